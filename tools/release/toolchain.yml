# What the manylinux wheel is built with. No library here may need more of libstdc++ than GCC 7's,
# which is why some are not the newest; auditwheel checks that.
channels: [conda-forge]
dependencies:
  - gxx_linux-64=12.4
  - sysroot_linux-64=2.28
  - cuda-nvcc-impl=13.0
  - cuda-cudart-dev=13.0
  - patchelf=0.19
  - cli11=2.3
  - flatbuffers=23.5
  - fmt=9.1
  - lerc=4.0.0=h27087fc_0
  - libhwy=1.4
  - libjpeg-turbo=3.2
  - libpng=1.6
  - libprotobuf=3.21.7
  - libtiff=4.7.1
  - libutf8proc=2.11
  - libwebp-base=1.6
  - libzip=1.12
  - nlohmann_json=3.11
  - pugixml=1.15
  - xxhash=0.8
  - yaml-cpp-static=0.8
  - zlib=1.3
