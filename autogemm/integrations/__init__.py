"""Other libraries, one module each, imported only on use."""
