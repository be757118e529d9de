import sys

from trace_client.cli import main

sys.exit(main())
