"""Detectors' files, built byte by byte or by their own libraries."""

import struct

import numpy as np

PILATUS_HEADER = (
    "# Detector: PILATUS 300K, S/N 3-0001\r\n# 2021-03-04T05:06:{second:02}.250\r\n"
    "# Pixel_size 172e-6 m x 172e-6 m\r\n# Exposure_time 0.0977000 s\r\n"
    "# Count_cutoff 1048500 counts\r\n# Threshold_setting: 6331 eV\r\n"
    "# Wavelength 0.97950 A\r\n# Start_angle {angle:.4f} deg.\r\n"
)


def write_cbf(path, frame, number=0):
    from fabio.cbfimage import CbfImage

    header = {
        "_array_data.header_convention": "PILATUS_1.2",
        "_array_data.header_contents": PILATUS_HEADER.format(second=number, angle=number / 4),
    }
    CbfImage(frame, header).write(str(path))


def edf_frame(frame, block=512, body=None, **more):
    body = frame.tobytes() if body is None else body
    entries = {
        "ByteOrder": "HighByteFirst" if frame.dtype.byteorder == ">" else "LowByteFirst",
        "DataType": {"u2": "UnsignedShort", "f4": "FloatValue"}[frame.dtype.str[1:]],
        **{f"Dim_{axis}": length for axis, length in enumerate(frame.shape[::-1], 1)},
        "Size": len(body),
        **more,
    }
    text = "{\n" + "".join(f"{key} = {value} ;\n" for key, value in entries.items())
    return text.ljust(block - 2).encode() + b"}\n" + body


def mrc_bytes(shape, mode, body, order="<", **fields):
    """`fields` gives the first byte, the format and the values of each further field."""
    header = bytearray(1024)
    struct.pack_into(f"{order}4i", header, 0, *shape[::-1], mode)
    for offset, form, *values in fields.values():
        struct.pack_into(order + form, header, offset, *values)
    return bytes(header) + body


def mib_bytes(frames, kind="U16", counters=1):
    """As version 0.77 of Merlin writes them, 2 ms apart."""
    records = []
    for index, frame in enumerate(frames):
        number, counter = divmod(index, counters)
        text = (
            f"MQ1,{number + 1:06},00384,01,{frame.shape[1]:04},{frame.shape[0]:04},{kind},   1x1,"
            f"01,2021-10-04 12:57:48.{2000 * number:06},0.001000,{counter},0,0,5.700000E+1,"
            f"9.000000E+1,{'0.000000E+0,' * 6}3RX,{'000,' * 27}"
            f"MQ1A,2021-10-04T16:57:48.{2000 * number:06}438Z,1000000ns,12,"
        )
        body = frame.astype(np.dtype(frame.dtype).newbyteorder(">")).tobytes()
        records.append(text.encode().ljust(384, b"\0") + body)
    return b"".join(records)
