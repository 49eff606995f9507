"""Small random models, run with several features at once and compared with the stock model.

A fault of the PyTorch layer tends to need two features, each of which passes its own tests. To pair
a new feature with all the others, add its class to `features.py`.

| File | Has |
|---|---|
| `networks.py` | The models, and the places in them where a feature can act |
| `formulas.py` | The masked norms of the stock model, which PyTorch lacks |
| `routes.py`, `features.py` | What is combined |
| `cases.py` | Which combinations are run |
| `training.py` | A few training steps of one model, and the values that they give |
| `comparison.py` | When those values, or an error, count as right |
"""
