# A small three-level detector that uses every steelblocks block. Build it after
# steelblocks.integrations.ultralytics.register(). A row is [input layer, repeats, block, arguments].
nc: 6
depth_multiple: 0.5 # scales the repeats
width_multiple: 0.25 # scales the widths

backbone:
  - [-1, 1, SobelStem, [64]] # 0: stride 2
  - [-1, 1, steelblocks.RepConv, [128, 2]] # 1: stride 4
  - [-1, 1, steelblocks.RepConv, [256, 2]] # 2: stride 8
  - [-1, 4, steelblocks.RepConv, [256]] # 3
  - [-1, 1, steelblocks.RepConv, [384, 2]] # 4: stride 16
  - [-1, 1, LWGA, [pooled]] # 5
  - [-1, 1, Conv, [512, 3, 2]] # 6: stride 32
  - [-1, 1, DLKA, [{ kernel_sizes: [3, 5] }]] # 7
  - [-1, 1, LWGA, [full]] # 8: the coarse output

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 9
  - [[-1, 5], 1, Concat, [1]] # 10
  - [-1, 1, ECA, []] # 11
  - [-1, 1, Conv, [384, 1]] # 12: the middle output
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 13
  - [3, 1, SDEP, []] # 14: shallow detail from the backbone
  - [[13, 14], 1, Concat, [1]] # 15
  - [-1, 1, Conv, [256, 1]] # 16
  - [-1, 1, LWGA, [conv]] # 17: the fine output
  - [[17, 12, 8], 1, Detect, [nc]] # 18
