"""The kernels' source, as Jinja templates and headers, and the code that renders it."""
