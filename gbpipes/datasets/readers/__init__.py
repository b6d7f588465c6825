"""Reading people's own files. These modules import PyArrow, so the public ones import them on first use."""
