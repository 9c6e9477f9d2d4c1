"""The torch.compile backend, and all that imports torch._inductor. This module itself imports no torch.

`backend` gives the options, which install `passes`. That takes a graph down these folders:

    graph/    finds the GEMMs and what could be fused with them, and rewrites the graph
    select/   races a fusion against its unfused code, and a kernel against ATen and Inductor's templates
    codegen/  the call that generated code makes
    hooks/    all that patches torch, and when to step aside
"""
