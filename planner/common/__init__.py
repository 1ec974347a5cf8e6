"""What every layer uses: errors, records read from files, wording and progress bars."""
