"""What a deformable convolution samples at whole coordinates and at the borders, on every back end."""

IMAGE = [[1.0, 2, 4], [10, 20, 40], [100, 200, 400]]

# y and x, then the value and its right-hand derivatives along y and x.
TABLE = [
    (0, 0, 1, 9, 1),
    (0.5, 0.5, 8.25, 13.5, 5.5),
    (2, 2, 400, -400, -400),
    (-0.25, 1, 1.5, 2, 1.5),
    (2.25, 1, 150, -200, 150),
    (-1, 1, 0, 2, 0),
    (1, -1, 0, 0, 10),
    (-1, -1, 0, 0, 0),
    (3, 1, 0, 0, 0),
    (1, 3, 0, 0, 0),
]
