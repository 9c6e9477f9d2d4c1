"""Our call in Inductor's IR and in the code that it generates."""
