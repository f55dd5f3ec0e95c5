"""What every layer above needs: errors, progress bars, threads, binary records, mapped files and child processes."""
