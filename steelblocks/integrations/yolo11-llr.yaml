# YOLOv11-LLR, with the layers and keys of steelblocks.create_model("yolo11n-llr"). Ultralytics finds this file as
# yolo11n-llr.yaml, yolo11s-llr.yaml and so on. Build it after steelblocks.integrations.ultralytics.register().
nc: 6
scales: # repeats, widths, and the largest nominal width
  n: [0.50, 0.25, 1024]
  s: [0.50, 0.50, 1024]
  m: [0.50, 1.00, 512]
  l: [1.00, 1.00, 512]
  x: [1.00, 1.50, 512]

backbone:
  - [-1, 1, Conv, [64, 3, 2]] # 0
  - [-1, 1, Conv, [128, 3, 2]] # 1
  - [-1, 2, steelblocks.C3k2, [256, False, 0.25, { repconv: true }]] # 2
  - [-1, 1, Conv, [256, 3, 2]] # 3
  - [-1, 2, steelblocks.C3k2, [512, False, 0.25, { repconv: true }]] # 4: stride 8
  - [-1, 1, Conv, [512, 3, 2]] # 5
  - [-1, 2, steelblocks.C3k2, [512, True, { repconv: true }]] # 6: stride 16
  - [-1, 1, Conv, [1024, 3, 2]] # 7
  - [-1, 2, steelblocks.C3k2, [1024, True, { repconv: true }]] # 8
  - [-1, 1, SPPF, [1024, 5]] # 9
  - [-1, 2, C2PSA_DLKA, [1024]] # 10: stride 32

head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 11
  - [[-1, 6], 1, Concat, [1]] # 12
  - [-1, 2, steelblocks.C3k2, [512, False, { repconv: true }]] # 13
  - [-1, 1, nn.Upsample, [None, 2, nearest]] # 14
  - [[-1, 4], 1, Concat, [1]] # 15
  - [-1, 2, steelblocks.C3k2, [256, False, { repconv: true, lwga: conv }]] # 16: the fine output
  - [-1, 1, Conv, [256, 3, 2]] # 17
  - [[-1, 13], 1, Concat, [1]] # 18
  - [-1, 2, steelblocks.C3k2, [512, False, { repconv: true, lwga: pooled }]] # 19: the middle output
  - [-1, 1, Conv, [512, 3, 2]] # 20
  - [[-1, 10], 1, Concat, [1]] # 21
  - [-1, 2, steelblocks.C3k2, [1024, True, { repconv: true, lwga: full }]] # 22: the coarse output
  - [[16, 19, 22], 1, Detect, [nc]] # 23
