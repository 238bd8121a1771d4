"""A constant column is standardised in pandas, so it is NaN in every row. An earlier NaN is harmless."""

import numpy as np
import pandas as pd
import torch

df = pd.DataFrame({"age": np.arange(64.0) + 20, "income": np.arange(64.0) * 100, "country_code": 7.0})
growth = df["income"].pct_change()  # decoy
df = (df - df.mean()) / df.std()  # origin
X = torch.tensor(df.values, dtype=torch.float32)  # related
torch.nn.Linear(3, 1)(X).square().mean().backward()
