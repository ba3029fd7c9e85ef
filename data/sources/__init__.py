"""Training text as users store it: its records, and the forms in which a model may have been trained on them."""

from . import skip_reasons
from .chat_template import ChatTemplate
from .contents import Content, Conversation, PromptCompletion, RenderedText, Text, TokenizedText
from .json_values import iter_escaped_variants
from .prompt_formats import FORMS, PromptFormatter
from .read_stats import ReadStats, SkippedCount, SkippedJson
from .record_parser import RecordParser
from .records import Record, get_location_path
from .reservoir import ReservoirSampler
from .skip_reasons import describe_skip_reason
from .sources import Sources
from .windows import Window, iter_windows
