"""Streaming rewriters that edit the values in a file of training data, and keep everything else as it is."""

from .fields import EditableRecord, Field, FieldType, RecordEditor, TextEdit
from .formats import rewrite_file
