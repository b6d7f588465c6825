"""Arrays in files: mapping them, and folders of them that are written atomically."""
