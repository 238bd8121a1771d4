from pathlib import Path

import torch

print('NaN in the loss (train.py:12), born as NaN at train.py:11')
device = None if torch.cuda.is_available() else "cpu"
saved = torch.load(Path(__file__).with_name('operands.pt'), map_location=device, weights_only=True)
args, kwargs = saved["args"], saved["kwargs"]
result = torch.ops.aten.log.default(*args, **kwargs)
result = args[0] if result is None else result
outputs = result if isinstance(result, (tuple, list)) else [result]
tensors = [(f"output {place}", each) for place, each in enumerate(outputs)]
for name, tensor in tensors:
    if torch.is_tensor(tensor) and tensor.dtype.is_floating_point | tensor.dtype.is_complex:
        finite = (tensor.float() if tensor.element_size() == 1 else tensor).isfinite()
        print(f"{name!s:.200}: {(~finite).sum()} of {tensor.numel()} values are not finite")
