"""A source that exceeds these limits is refused, quickly and in bounded memory."""

LONGEST_LINE = 8 * 2**20
MOST_COLUMNS = 100_000  # of a table; items that are rated have no limit
MOST_CATEGORIES = 100_000  # in one column
# An archive may expand to any size up to the first figure, and beyond it to this many times its own.
FREE_EXPANSION, MOST_EXPANSION = 256 * 2**20, 200
MOST_MEMBERS = 1_000_000
DEEPEST_NESTING = 4
MOST_SHEET_CELLS = 50_000_000  # up to the last row and column that are in use
LARGEST_PAIRS_FILE = 2**30
