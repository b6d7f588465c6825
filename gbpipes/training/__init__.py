"""Message passing, masked operations, step capture and inference."""
