"""All that patches torch, and when to step aside. `import autogemm` loads this, so it imports no torch."""
