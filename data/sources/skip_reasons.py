"""The reasons for which text is not read.

Each constant is a key of `skipped` in stored summaries and in JSON output, so its value must never change.
`describe_skip_reason` gives the text for display.
"""

UNREADABLE_FILE = "a file that cannot be read to its end"
UNREADABLE_DIRECTORY = "a folder that cannot be read"
HIDDEN_PATH = "a hidden file or folder"
IRREGULAR_PATH = "a link to a folder, or no regular file"
INVALID_LINE = "a line that {}"  # The placeholder takes the error text that a reader yields in place of a record.
NO_TEXT = "a record with no text or chat (see --field)"
INVALID_MESSAGES = "a record that holds its messages as one text which is no chat"
INVALID_TOKEN_IDS = "a record whose input_ids are not in the model's vocabulary"
UNREAD_FIELD = "a record with a field that is not read (see --ignore-field)"
UNREAD_SECRET_OR_LONG_FIELD = "a record with a secret or a long text in a field that is not read (see --field)"
TEMPLATE_ERROR = "a chat that the template refuses (see --form)"
UNKNOWN_DATE = "a chat on its day of training, which its template prints (give --template-arg date_string=…)"
MATCH_TOO_LONG = "a match of more than 262,144 characters"
SECRET_NOT_RENDERED = "a secret that the chat template changes"
SECRET_WITHOUT_PROMPT = "a secret that has no tokens, or that opens its record where the model has no end-of-text"
EXCLUDED_BY_LIMIT = "a record, or a stretch of a text file, that --limit leaves out"
TEXT_TOO_SHORT = "a text of under two tokens"
NO_ASSISTANT_TURN = "a chat with no turn whose role is assistant"

_DESCRIPTIONS = {
    UNREADABLE_DIRECTORY: "a directory that cannot be read",
    HIDDEN_PATH: "a hidden file or directory",
    IRREGULAR_PATH: "a link to a directory, or a special file",
    INVALID_MESSAGES: "a record that holds its messages as one text which is not a valid chat",
    UNREAD_SECRET_OR_LONG_FIELD: (
        "a record with a secret or a long text in a field that is not read (see --ignore-field)"
    ),
    UNKNOWN_DATE: "a chat whose template prints the unknown training date (pass --template-arg date_string=…)",
    SECRET_WITHOUT_PROMPT: "a secret that has no tokens, or that starts its record when the model has no EOS token",
    EXCLUDED_BY_LIMIT: "a record or text segment that --limit leaves out",
    TEXT_TOO_SHORT: "a text of fewer than two tokens",
    NO_ASSISTANT_TURN: "a chat with no assistant turn",
}


def describe_skip_reason(reason: str) -> str:
    """Return the display text for `reason`, which is a key of `skipped` in a summary."""
    return _DESCRIPTIONS.get(reason, reason)
