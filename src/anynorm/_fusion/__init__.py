"""`torch.compile`: our functions inside a graph, and the back end that rewrites one.

`capture` puts a call into Dynamo's graph, and `ops` is what AOTAutograd makes of it. `backend`
finds norms (`norms`), grows each over its `neighbours`, and asks `effects` whether that is safe.
"""
