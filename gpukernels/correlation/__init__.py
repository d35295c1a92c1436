"""Alignment by intensity: an FFT search, a Gauss-Newton refinement, and a check of the answer.

Hot pixels and small holes are filled from their neighbours, and masked pixels have no weight. To
*whiten* an image is to keep its detail of 1 to 4 pixels, divide that by the local contrast, and
take off the means of rows and columns. Area then counts, and not brightness or a sensor's stripes.

1. Both frames are binned to at most 136 x 136 pixels, whitened, and correlated by zero-padded FFTs,
   at angles 3 binned pixels apart at the corner. A frame with no match is tried again at up to 362.
2. Gauss-Newton steps go from that binning to full size, with cubic B-splines, and stop at 0.002
   pixels, or where a finer level would add more noise than detail. See `cpu_fitting`. For a smooth
   sample in noise, the survey has them start two binnings coarser.
3. With ``"auto"``, keypoints give a second start if the score is under 9, another peak is notable,
   or the frame is less like its reference than is usual. The better answer is kept.
4. With a patch, shifts at the nodes are fitted likewise. A penalty on their second differences,
   which grows with the noise, makes empty patches follow their neighbours.

`verdict` scores the answer, and `survey` chooses what the frames of a stack are compared with.
"""

from gpukernels.correlation.correlator import Correlator

__all__ = ["Correlator"]
