# The trainer. Build it from the repository's root. The base needs Python 3.11 or later with pip, and for GPUs
# a C++ compiler. Its own torch is kept if that is 2.11 to 2.16; NVIDIA's comes with NCCL's network plugins.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.07-py3
FROM ${BASE_IMAGE}

COPY . /tmp/trainmaster
# A torch of the base's stays, with the NumPy that it was built against. All else is locked by our file, and not by
# NVIDIA's, which would block the newer libraries needed here.
RUN cd /tmp/trainmaster \
 && if python3 -m pip show --quiet torch; then sed -i -E '/^(torch|numpy)==/d' constraints.txt; fi \
 && PIP_CONSTRAINT= PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --constraint constraints.txt \
    '.[megatron]' \
 && rm -rf /tmp/trainmaster

USER 1000:1000
CMD ["trainmaster-trainer"]
