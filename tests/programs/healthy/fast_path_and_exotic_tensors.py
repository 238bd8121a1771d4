"""Tensors that are not plain memory (nested, sparse, packed, fake, freed), and constructors that fail under a mode."""

import copy
import pickle

import torch
from _digest import digest
from torch import nn
from torch._subclasses import FakeTensorMode

torch.manual_seed(0)
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2).eval()
x = torch.randn(3, 5, 16)
padding = torch.arange(5)[None] >= torch.tensor([5, 3, 2])[:, None]
for context in (torch.no_grad, torch.inference_mode):
    with context():
        padded = encoder(x, src_key_padding_mask=padding)
        print(context.__name__, digest(encoder(x)), digest(padded), padded[2, 4, 0].item())

x = torch.randn(4, 4)
print("coo", digest(torch.sparse.mm(x.relu().to_sparse(), x)))
print("csr", digest(x.relu().to_sparse_csr() @ x))
print("nested", digest(torch.nested.nested_tensor([x, x[:2]]).sin().to_padded_tensor(0)))
print("jagged", digest(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sin().values()))
print("meta", nn.Linear(4, 4, device="meta")(x.to("meta")).shape)
print("quantized", digest(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize()))
print("dynamic", digest(torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))(x)))
print("mkldnn", digest(x.to_mkldnn().relu().to_dense()))
print("float8", digest(x.to(torch.float8_e4m3fn).float()))
packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
print("float4", (packed.clone() if torch.__version__ >= "2.11" else packed).shape)  # older ones cannot copy it
print("lazy", digest(nn.LazyLinear(3)(x)))
with FakeTensorMode():
    print("fake", (torch.ones(3) * 2).shape)

embedding = nn.Embedding(5, 3, sparse=True)
opt = torch.optim.SparseAdam(embedding.parameters())
embedding(torch.tensor([1, 1, 2])).sum().backward()
opt.step()
print("sparse gradient", digest(embedding.weight))
print("copies", digest(copy.deepcopy(x), pickle.loads(pickle.dumps(x))))

freed = x.clone()
freed.untyped_storage().resize_(0)
freed.untyped_storage().resize_(64)
print("freed and regrown", digest(freed.copy_(x)))

a, b = x * 2, x * 3
torch.utils.swap_tensors(a, b)
print("swapped", digest(a))


class Sub(torch.Tensor):
    pass


print("types", [type(t).__name__ for t in (x.as_subclass(Sub), Sub([1.0, 2.0]), Sub(x), nn.Parameter(x))])
print("legacy", digest(torch.FloatTensor([1, 2]), torch.Tensor(x)))
print("no copy", x[0]._base is x, x.to(torch.float32) is x, torch.from_numpy(x.numpy()).data_ptr() == x.data_ptr())
# PyTorch 2.8 cannot show a dispatch mode an integer beyond int64.
huge = 2**63 if torch.__version__ >= "2.11" else 2**62
print("scalars", digest(x.half() * 1e-5, x.double() + huge, torch.tensor([1]) * 2.5))
