"""The `torch.compile` back end, which fuses each norm in Dynamo's graph with its neighbours.

`backend` finds the norms (`patterns`), grows each `match` over the operations around it (`rules`),
and asks `effects` whether replacing them by one call could be noticed.
"""
