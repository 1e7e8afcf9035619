"""Plain iterators over files, and Example parsing."""
