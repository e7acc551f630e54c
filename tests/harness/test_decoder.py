import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from steelblocks.harness.data.decoder import Picture, read_picture
from steelblocks.harness.data.images import read_image
from tests.harness.sets import HEIGHT, WIDTH, picture, put

GREY = picture(0)[0]
COLOUR = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])


def saved(path, pixels, mode=None, **options):
    Image.fromarray(pixels).convert(mode).save(path, **options)
    return path


def tiff(values, bits, photometric, planar=False, order="<"):
    """Uncompressed, with one strip for each plane."""
    values = np.atleast_3d(values).astype(np.uint16)
    strips = []
    for plane in values.transpose(2, 0, 1) if planar else [values]:
        digits = (plane[..., None] >> np.arange(bits)[::-1] & 1).reshape(HEIGHT, -1)
        strips.append((plane.astype(f"{order}u2") if bits == 16 else np.packbits(digits, axis=1)).tobytes())
    tags = {256: [WIDTH], 257: [HEIGHT], 258: [bits], 262: [photometric]}
    tags |= {273: [8 + i * len(strips[0]) for i in range(len(strips))], 277: [values.shape[2]], 278: [HEIGHT]}
    tags |= {279: [*map(len, strips)], 284: [1 + planar]}
    body, table = b"".join(strips), struct.pack(f"{order}H", len(tags))
    for tag, items in tags.items():
        table += struct.pack(f"{order}HHII", tag, 4, len(items), 8 + len(body) if items[1:] else items[0])
        body += struct.pack(f"{order}{len(items)}I", *items)
    return (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body)) + body + table + bytes(4)


def png(values, bits, colour_type, **chunks):
    values = np.atleast_3d(values).astype(np.uint16)
    rows = np.packbits((values[..., None] >> np.arange(bits)[::-1] & 1).reshape(HEIGHT, -1), axis=1)
    header = struct.pack(">IIBB3x", WIDTH, HEIGHT, bits, colour_type)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes()), "IEND": b""}
    bodies = [name.encode() + content for name, content in chunks.items()]
    framed = [struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def levels(path):
    found = read_picture(path)
    return found.pixels / (found.stated_white or 65535)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_a_grey_picture_is_the_same_however_it_is_saved(tmp_path, suffix, mode):
    np.testing.assert_array_equal(read_image(saved(tmp_path / f"a{suffix}", GREY, mode)), GREY)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("pixels", [GREY, COLOUR], ids=["grey", "colour"])
def test_alpha_changes_no_value(tmp_path, suffix, pixels):
    path = saved(tmp_path / f"a{suffix}", np.dstack([pixels, GREY[::-1]]), lossless=True, exact=True)
    np.testing.assert_array_equal(read_image(path), pixels)


@pytest.mark.parametrize("bits", [1, 4, 8, 10, 12, 14, 16])
@pytest.mark.parametrize("photometric", [0, 1], ids=["white is zero", "black is zero"])
@pytest.mark.parametrize("order", "<>")
def test_grey_tiffs_have_the_levels_that_their_header_means(tmp_path, bits, photometric, order):
    white = 2**bits - 1
    values = (GREY / 255 * white).round()
    path = put(tmp_path / "a.tif", tiff(values if photometric else white - values, bits, photometric, order=order))
    np.testing.assert_allclose(levels(path), values / white, atol=1e-9)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("photometric", [1, 2, 5], ids=["grey with extra samples", "RGB", "CMYK"])
def test_tiffs_of_several_samples(tmp_path, bits, planar, photometric):
    values = np.dstack([~COLOUR, 0 * GREY]) if photometric == 5 else COLOUR
    path = put(tmp_path / "a.tif", tiff(values.astype(int) * (2**bits - 1) // 255, bits, photometric, planar))
    np.testing.assert_allclose(levels(path), (GREY if photometric == 1 else COLOUR) / 255, atol=2e-5)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("chunks", [{}, {"gAMA": struct.pack(">I", 100_000)}, {"tRNS": bytes(2)}], ids=str)
def test_grey_pngs_have_the_levels_that_they_store(tmp_path, bits, chunks):
    values = (GREY / 255 * (2**bits - 1)).round()
    path = put(tmp_path / "a.png", png(values, bits, 0, **chunks))
    np.testing.assert_allclose(levels(path), values / (2**bits - 1), atol=1e-9)


@pytest.mark.parametrize("colour_type", [2, 4, 6], ids=["RGB", "grey and alpha", "RGBA"])
def test_16_bit_pngs_of_several_samples(tmp_path, colour_type):
    values = (GREY if colour_type == 4 else COLOUR).astype(np.uint16) * 251
    stored = values if colour_type == 2 else np.dstack([values, GREY])
    np.testing.assert_array_equal(read_image(put(tmp_path / "a.png", png(stored, 16, colour_type))), values)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_pngs_palette_is_applied_and_its_transparency_is_not(tmp_path, bits):
    palette, indices = COLOUR.reshape(-1, 3)[: 2**bits], GREY >> 8 - bits
    path = put(tmp_path / "a.png", png(indices, bits, 3, PLTE=palette.tobytes(), tRNS=b"\0\x80"))
    np.testing.assert_array_equal(read_image(path), palette[indices])


@pytest.mark.parametrize("suffix", [".pbm", ".bmp"])
def test_pictures_of_one_bit(tmp_path, suffix):
    marks = GREY[:, :77] > 40
    np.testing.assert_array_equal(read_image(put(tmp_path / f"a{suffix}", marks)), marks * 255)


@pytest.mark.parametrize("white", [15, 255, 1000, 4095, 65535])
@pytest.mark.parametrize("kind", ["P2", "P5", "P6"])
def test_a_pnm_states_its_white(tmp_path, white, kind):
    values = ((COLOUR if kind == "P6" else GREY) / 255 * white).astype(">u2" if white > 255 else "u1")
    body = " ".join(map(str, values.flat)).encode() + b"\n" if kind == "P2" else values.tobytes()
    path = put(tmp_path / "a.pnm", f"{kind}\n# 7 9\n{WIDTH} {HEIGHT}\n{white}\n".encode() + body)
    np.testing.assert_allclose(levels(path), values / white, atol=1e-9)


@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
def test_a_pgm_with_windows_line_ends(tmp_path, end):
    values = (GREY * np.uint16(16)).astype(">u2")
    values[0, 0] = ord("\n") * 256
    path = put(tmp_path / "a.pgm", f"P5\r\n{WIDTH} {HEIGHT}\r\n4095".encode() + end + values.tobytes())
    np.testing.assert_array_equal(read_image(path), values)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm", ".bmp"])
def test_a_line_scan_strip_is_read_whole(tmp_path, suffix):
    strip = np.resize(GREY, (70_000, 2))
    np.testing.assert_array_equal(read_image(put(tmp_path / f"a{suffix}", strip)), strip)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_come_upright(tmp_path, suffix, orientation):
    stored = Image.fromarray(COLOUR)
    stored.getexif()[274] = orientation
    path = saved(tmp_path / f"a{suffix}", COLOUR, exif=stored.getexif(), lossless=True)
    np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize(
    ("suffix", "mode", "options"),
    [(".jpg", "CMYK", {}), (".jpg", "RGB", {"progressive": True}), (".tif", "RGB", {"compression": "jpeg"})],
)
def test_kinds_of_jpeg(tmp_path, suffix, mode, options):
    image = read_image(saved(tmp_path / f"a{suffix}", GREY, mode, quality=95, **options))
    assert abs(image - GREY.astype(float)).mean() < 2


def test_a_cameras_odd_jpeg_header_is_read_and_hides_no_damage(tmp_path):
    whole = read_image(path := saved(tmp_path / "a.jpg", GREY))
    content = path.read_bytes().replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    np.testing.assert_array_equal(read_image(put(path, content)), whole)
    with pytest.raises(ValueError, match="damaged"):
        read_image(put(path, content[:-300]))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp", ".pgm", ".webp"])
@pytest.mark.parametrize("end", [b"", b"\xff\xd9"], ids=["cut", "cut and closed"])
def test_a_truncated_image_is_refused(tmp_path, suffix, end):
    path = put(tmp_path / f"a{suffix}", GREY)
    with pytest.raises(ValueError, match="damaged"):
        read_image(put(path, path.read_bytes()[:-300] + end))


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"])
def test_a_tiff_that_lost_a_block_is_refused(tmp_path, compression):
    content = (path := saved(tmp_path / "a.tif", GREY, compression=compression)).read_bytes()
    with pytest.raises(ValueError, match="damaged"):
        read_image(put(path, content[:200] + bytes(400) + content[600:]))


def test_what_has_no_one_right_reading_is_refused(tmp_path):
    with pytest.raises(ValueError, match="are float"):
        read_image(put(tmp_path / "float.tif", np.ones((4, 4), np.float32)))
    with pytest.raises(ValueError, match="several pages"):
        read_image(saved(tmp_path / "pages.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)]))
    with pytest.raises(ValueError, match="Lab or raw"):
        read_image(put(tmp_path / "lab.tif", tiff(COLOUR, 8, 8)))
    with pytest.raises(ValueError, match="save it upright"):
        read_image(saved(tmp_path / "turned.tif", GREY, compression="jpeg", tiffinfo={274: 3}))


def test_limits_are_applied_to_the_header_and_the_length(tmp_path):
    content = bytearray(put(tmp_path / "a.png", GREY).read_bytes())
    content[16:24] = struct.pack(">II", 32769, 32769)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ValueError, match="over the limit"):
        read_image(put(tmp_path / "a.png", bytes(content + bytes(2**20))))
    os.truncate(put(tmp_path / "a.webp", GREY), 2**31)
    with pytest.raises(ValueError, match="over the limit"):
        read_image(tmp_path / "a.webp")


@pytest.mark.skipif(sys.platform != "linux", reason="needs pipes, and names that are not text")
def test_a_pipe_is_refused_and_a_name_in_gbk_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(ValueError, match="not a regular file"):
        read_image(tmp_path / "pipe.png")
    np.testing.assert_array_equal(read_image(put(tmp_path / os.fsdecode(b"\xb8\xd6.png"), GREY)), GREY)


@pytest.mark.parametrize(
    ("usual", "hot", "stored", "white"),
    [(900, 1024, 255, 1023), (3000, 65535, 255, 4095), (900, 65535, 4095, 4095), (40000, 0, 4095, 65535)],
)
def test_hot_pixels_do_not_move_the_white_level(usual, hot, stored, white):
    pixels = np.full((64, 64), usual, np.uint16)
    pixels[:3, :3] = hot
    assert Picture(pixels, 1, None).white_level(stored) == white


def test_importing_the_harness_changes_nothing_in_the_process():
    script = """
import os, warnings, cv2, torch, rich.progress, yaml, safetensors.torch
from PIL import Image
def state():
    log = cv2.utils.logging.getLogLevel() if hasattr(cv2.utils, "logging") else None
    return Image.MAX_IMAGE_PIXELS, log, cv2.getNumThreads(), [*warnings.filters], {**os.environ}
before = state()
import steelblocks.harness.predict, steelblocks.harness.evaluate, steelblocks.harness.training.batches
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
