"""The decode megakernel: whole steps, several a launch, in one persistent Gluon kernel.

It is written a thread at a time. Every Gluon scalar here is a register of one thread, `ptx` supplies the warp-level
instructions, and a branch is only ever taken on a value that is the same in all lanes of a warp.
`branches.py` composes the phases, and `step.py` the steps; `docs/architecture.md` has the picture.
"""
