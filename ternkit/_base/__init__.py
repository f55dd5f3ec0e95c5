"""What every layer above needs: errors, progress bars, threads, binary records, mapped files and child processes."""

from ternkit._base.amounts import amount, file_size
from ternkit._base.arguments import as_path, checks_arguments
from ternkit._base.errors import TernkitError, about, notes, os_errors, require
from ternkit._base.mapping import MappedFile
from ternkit._base.memory import fits_easily, require_memory, return_free_memory
from ternkit._base.prefixes import shared_length
from ternkit._base.progress import progress_bar
from ternkit._base.records import (
    MAX_SECTION,
    Cursor,
    Field,
    Record,
    section,
    sized,
    write_addressed_record,
    write_record,
)
from ternkit._base.threads import lazy, thread_count
from ternkit._base.validation import from_json, validated
