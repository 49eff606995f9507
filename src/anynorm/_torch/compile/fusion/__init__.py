"""The `torch.compile` back end, which fuses each norm in Dynamo's graph with its neighbours.

`backend` finds each norm with `patterns`, and extends its `Match` over the operations around it
with `rules`. It keeps an extension only if `effects` finds that replacing those nodes by one call
leaves the program's behaviour unchanged. `copies` copies an operand where the stock model would.
`dead` finds the operands that a call may overwrite. `halves` is for calls with coefficients.
`graph` has the helpers that read nodes.
"""
