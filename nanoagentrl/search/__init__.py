"""Finds passages for a query: by BM25 in a corpus file, or from a server with Search-R1's API."""

from nanoagentrl.search._search import Search
from nanoagentrl.search.config import SearchConfig

__all__ = ["Search", "SearchConfig"]
