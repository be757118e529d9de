"""Hands a file, or the files of an Ascend worker, to the right reader."""

from trace_collector.formats.files.problems import Problems
from trace_collector.imports.ascend import folder
from trace_collector.imports.readers import chrome, logs, snapshots
from trace_collector.imports.recording import Recording
from trace_collector.imports.source import Source


def read(sources: list[Source], problems: Problems, *, is_folder: bool) -> Recording:
    if is_folder:
        return folder.read(sources, problems)
    (source,) = sources
    shape = source.shape()
    if shape == "archive":
        return folder.read(list(source.members()), problems)
    if shape == "pickle":
        recording = snapshots.read(source, problems)
    elif shape == "log":
        recording = logs.read(source, problems)
    elif shape in ("object", "bare"):
        recording = chrome.read(source, problems, is_bare=shape == "bare")
    else:
        return folder.read(sources, problems)
    recording.digest = source.digest
    return recording
