"""A drop-in for ``keras.layers``: all of its names, with tuned layers in place of stock ones.

Class names, weights and initial values equal stock's, so weight files load both ways.
"""

from typing import TYPE_CHECKING, Any

from keras.layers import *  # noqa: F403

from flax_xla_ops.keras._layers.activation import Activation as Activation
from flax_xla_ops.keras._layers.cache import DynamicUpdateSlice as DynamicUpdateSlice
from flax_xla_ops.keras._layers.conv import Conv1D as Conv1D
from flax_xla_ops.keras._layers.conv import Conv1DTranspose as Conv1DTranspose
from flax_xla_ops.keras._layers.conv import Conv2D as Conv2D
from flax_xla_ops.keras._layers.conv import Conv2DTranspose as Conv2DTranspose
from flax_xla_ops.keras._layers.conv import Conv3D as Conv3D
from flax_xla_ops.keras._layers.conv import Conv3DTranspose as Conv3DTranspose
from flax_xla_ops.keras._layers.conv import DepthwiseConv1D as DepthwiseConv1D
from flax_xla_ops.keras._layers.conv import DepthwiseConv2D as DepthwiseConv2D
from flax_xla_ops.keras._layers.conv import SeparableConv1D as SeparableConv1D
from flax_xla_ops.keras._layers.conv import SeparableConv2D as SeparableConv2D
from flax_xla_ops.keras._layers.dense import Dense as Dense
from flax_xla_ops.keras._layers.dense import EinsumDense as EinsumDense
from flax_xla_ops.keras._layers.dense import Embedding as Embedding
from flax_xla_ops.keras._layers.dropout import Dropout as Dropout
from flax_xla_ops.keras._layers.normalization import BatchNormalization as BatchNormalization
from flax_xla_ops.keras._layers.normalization import LayerNormalization as LayerNormalization
from flax_xla_ops.keras._layers.pooling import AveragePooling1D as AveragePooling1D
from flax_xla_ops.keras._layers.pooling import AveragePooling2D as AveragePooling2D
from flax_xla_ops.keras._layers.pooling import AveragePooling3D as AveragePooling3D
from flax_xla_ops.keras._layers.pooling import MaxPooling1D as MaxPooling1D
from flax_xla_ops.keras._layers.pooling import MaxPooling2D as MaxPooling2D
from flax_xla_ops.keras._layers.pooling import MaxPooling3D as MaxPooling3D
from flax_xla_ops.keras._sharding.annotations import ReplicaId as ReplicaId
from flax_xla_ops.keras._sharding.annotations import Sharding as Sharding
from flax_xla_ops.keras._sharding.per_shard import PerShard as PerShard

# Keras's aliases, which would otherwise still name the stock classes.
AvgPool1D = AveragePooling1D
AvgPool2D = AveragePooling2D
AvgPool3D = AveragePooling3D
Convolution1D = Conv1D
Convolution1DTranspose = Conv1DTranspose
Convolution2D = Conv2D
Convolution2DTranspose = Conv2DTranspose
Convolution3D = Conv3D
Convolution3DTranspose = Conv3DTranspose
MaxPool1D = MaxPooling1D
MaxPool2D = MaxPooling2D
MaxPool3D = MaxPooling3D
SeparableConvolution1D = SeparableConv1D
SeparableConvolution2D = SeparableConv2D

if TYPE_CHECKING:  # Keras ships no types, so mypy cannot follow the star import

    def __getattr__(name: str) -> Any: ...
