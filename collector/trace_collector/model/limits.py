"""What the collector accepts. `docs/http-api.md` states the same figures."""

MAX_BODY_BYTES = 32 * 2**20  # Before and after decompression.
MAX_HEADER_VALUES = 300_000
MAX_JSON_VALUES = 4_000_000
MAX_EVENTS = 500_000
MAX_DISTINCT_NAMES = 65_536
MAX_NAME_CHARS = 8192
MAX_ARGS_CHARS = 65_536
MAX_ARGS_DEPTH = 32
MAX_OPEN_SPANS = 10_000
MAX_RANK = 2**31 - 1
MAX_STEP = 2**53
# Instants lie within 73 years either side of 2000, so that any two can be subtracted and added.
MIN_TIME_NS = -(2**61) + 946_684_800 * 10**9
MAX_TIME_NS = 2**61 + 946_684_800 * 10**9
MAX_DURATION_NS = 2**57  # Four and a half years.
MAX_MEMORY_BYTES = 2**53

MAX_IMPORT_BYTES = 16 * 2**30  # Before and after decompression.
MAX_IMPORT_EVENTS = 100_000_000
MAX_IMPORT_EVENT_BYTES = 16 * 2**20
MAX_IMPORT_NAMES = 2_000_000
MAX_IMPORT_THREADS = 65_536
MAX_IMPORT_PROCESSES = 16_384
MAX_IMPORT_FILES = 256  # Of one Ascend worker.
MAX_WHOLE_FILE_BYTES = 2**30  # For what cannot be read in pieces: a snapshot, an Ascend table.
