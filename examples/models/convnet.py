"""ResNet-50 and DenseNet-121. Both map images `(batch, height, width, 3)` to logits."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class _ConvNet(nn.Module):
    """The layers that both networks are made of."""

    classes: int = 1000
    width: int = 64
    dtype: Any = jnp.float32
    train: bool = True

    @nn.nowrap
    def conv(self, x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
        return nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)

    @nn.nowrap
    def norm(self, x: jax.Array, **options: Any) -> jax.Array:
        return nn.BatchNorm(not self.train, momentum=0.9, dtype=self.dtype, **options)(x)

    @nn.nowrap
    def stem(self, images: jax.Array) -> jax.Array:
        x = nn.relu(self.norm(self.conv(images, self.width, 7, stride=2)))
        return nn.max_pool(x, (3, 3), strides=(2, 2), padding="SAME")

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean(axis=(1, 2)))


class ResNet(_ConvNet):
    """Bottleneck blocks with the stride on the 3x3 convolution. The defaults are ResNet-50."""

    stages: tuple[int, ...] = (3, 4, 6, 3)

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for stage, blocks in enumerate(self.stages):
            features = self.width * 2**stage
            for block in range(blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                y = nn.relu(self.norm(self.conv(x, features, 1)))
                y = nn.relu(self.norm(self.conv(y, features, 3, stride)))
                y = self.conv(y, 4 * features, 1)
                y = self.norm(y, scale_init=nn.initializers.zeros, name=f"gate_{stage}_{block}")
                if x.shape != y.shape:
                    x = self.norm(self.conv(x, 4 * features, 1, stride))
                x = nn.relu(x + y)
        return self.head(x)


class DenseNet(_ConvNet):
    """Each layer appends `growth` channels to its input. The defaults are DenseNet-121."""

    stages: tuple[int, ...] = (6, 12, 24, 16)
    growth: int = 32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = self.stem(images)
        for stage, layers in enumerate(self.stages):
            if stage > 0:
                x = self.conv(nn.relu(self.norm(x)), x.shape[-1] // 2, 1)
                x = nn.avg_pool(x, (2, 2), strides=(2, 2))
            for _ in range(layers):
                y = self.conv(nn.relu(self.norm(x)), 4 * self.growth, 1)
                y = self.conv(nn.relu(self.norm(y)), self.growth, 3)
                x = jnp.concatenate([x, y], axis=-1)
        return self.head(nn.relu(self.norm(x)))
