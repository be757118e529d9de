"""open a run's trace in Perfetto"""

import argparse
import json
import os
import sys
import webbrowser

from trace_client.cli.common import add_json_option
from trace_client.cli.reading import Reader, add_run_and_filters, run_path


def configure(parser: argparse.ArgumentParser) -> None:
    add_run_and_filters(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    reader, page = Reader(options), run_path(options, "open")
    reader.get(run_path(options))
    with reader.stream(page):  # A mistyped filter is better told here than in the browser.
        link = reader.url + page
    print(json.dumps({"url": link}) if options.json else link, flush=True)
    # Over SSH, `webbrowser` would fall back on a text browser, which cannot run Perfetto.
    has_screen = sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )
    if has_screen and not options.json:
        webbrowser.open(link)
    return 0
