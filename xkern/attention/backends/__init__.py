"""Every attention backend, one to a file. `table.py` puts them in order."""
