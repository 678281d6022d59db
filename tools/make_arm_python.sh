#!/usr/bin/env bash
# Makes FOLDER/bin/python: Debian's arm64 Python under qemu-user, with the aarch64 wheels that the tests need.
# It runs on Debian, needs no root, and changes nothing outside FOLDER.
#
#     tools/make_arm_python.sh FOLDER HOST_PYTHON
set -euo pipefail
command -v qemu-aarch64 > /dev/null || { echo "This needs Debian's qemu-user." >&2; exit 1; }
mkdir -p "$1"/{bin,root,apt/lists/partial,apt/archives/partial}
folder=$(realpath "$1") host_python=$2 project=$(realpath "$(dirname "$0")/..")

touch "$folder/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
  -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done

# Torch crashes as it loads unless Linux describes an Arm processor. qemu looks for a file under its root first.
registers=$folder/root/sys/devices/system/cpu/cpu0/regs/identification
mkdir -p "$registers" "$folder/root/proc"
echo 0x00000000414fd0c1 > "$registers/midr_el1"
printf 'processor : %d\nFeatures : fp asimd\nCPU implementer : 0x41\nCPU architecture: 8\nCPU variant : 0x4
CPU part : 0xd0c\nCPU revision : 1\n\n' $(seq 0 $(($(nproc --all) - 1))) > "$folder/root/proc/cpuinfo"

version=$(readlink "$folder/root/usr/bin/python3")
platforms=(--platform manylinux2014_aarch64)
for glibc in {18..36}; do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
"$host_python" -m pip install --quiet --upgrade --target "$folder/packages" --only-binary :all: "${platforms[@]}" \
  --python-version "${version#python}" --constraint "$project/constraints.txt" \
  torch numpy llvmlite platformdirs pytest hypothesis expecttest

cat > "$folder/bin/python" <<END
#!/bin/sh
export PYTHONPATH="$project/src:$folder/packages" PYTHONHOME="$folder/root/usr"
exec qemu-aarch64 -cpu "\${QEMU_CPU:-max,sve=off,pauth-impdef=on}" -L "$folder/root" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/bin/python"
