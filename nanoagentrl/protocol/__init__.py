"""Text to token ids and back: chat templates, call formats and inline tags."""

from nanoagentrl.protocol.chat import ChatProtocol, with_names
from nanoagentrl.protocol.formats import Schemas
from nanoagentrl.trajectory import Call

__all__ = ["Call", "ChatProtocol", "Schemas", "with_names"]
