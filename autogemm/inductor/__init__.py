"""The torch.compile backend, and all that imports torch._inductor. This module itself imports no torch.

`backend` gives the options, which install `passes`. As a backend it first runs `heads` and `trained_norms` on
Dynamo's graph, since they change both passes. Each takes a graph down these folders:

    graph/    finds the GEMMs and what could be fused with them, and rewrites the graph
    select/   races a fusion against its unfused code, and a kernel against ATen and Inductor's templates
    codegen/  the call that generated code makes
    hooks/    all that patches torch, and when to step aside
"""
