"""Running a list of steps over batches, on threads and across ranks. It knows no stage."""
