"""Half-precision inference with Linen. The logits overflow in one call, and a later one picks a class from them."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        h = nn.Dense(4, dtype=jnp.float16)(x)
        energy = h * h  # origin: overflow
        return nn.Dense(3, dtype=jnp.float16)(energy)


model = Classifier()
x = jax.random.normal(jax.random.key(1), (4, 3))
params = model.init(jax.random.key(0), x)
predict = jax.jit(model.apply)
for gain in (1, 30, 900):
    print(jnp.argmax(predict(params, gain * x), axis=-1).tolist())
