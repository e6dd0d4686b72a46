"""The error that scripts print without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the file, row or key, and the remedy."""
