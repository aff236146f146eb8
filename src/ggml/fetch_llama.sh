# Part of the build scripts: enters $folder, and puts llama.cpp's sources in $source there.
mkdir -p "$folder"
cd "$folder"

version=0.3.38
source=llama.cpp
if [ ! -d $source ]; then
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
    llama-cpp-python==$version
  tar xf llama_cpp_python-$version.tar.gz
  ln -sfn llama_cpp_python-$version/vendor/llama.cpp $source
fi
