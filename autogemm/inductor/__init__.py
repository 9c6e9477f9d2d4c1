"""The torch.compile backend, and all that imports torch._inductor. This module itself imports no torch.

In the order of a compile:

    autoload, backend   join Inductor; give the options, and the graph pass that they install
    support, probe      when to step aside; and whether an unknown torch has what we need
    passes              tunes a graph's GEMMs (sites) together, and keeps the fusions that win
    fusions, chains     find them; pointwise and activations spell their epilogues
    contest, rewrite    race each against its unfused code, and put the winners into the graph
    stock               turns max-autotune on for each GEMM that we take, and off if its lowering fails
    choices, lowering   pick between our kernel, ATen and Inductor's templates for each plain GEMM
    call, fallback      what the generated code calls; and torch, for an M that has no kernel
"""
