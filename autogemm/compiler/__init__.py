"""Source in, binary out. Nothing here needs a GPU or torch."""
