"""The files that the kernel shows for a `Hardware`, as a dictionary from path to content."""

import ipaddress
import os
from typing import NamedTuple

FOLDER, DEVICE = object(), object()
PARTITIONS = {"SPX": 1, "DPX": 2, "QPX": 4, "CPX": 8}
STATES = {"DOWN": 1, "INIT": 2, "ARMED": 3, "ACTIVE": 4}
WIDTHS = {10: "1X QDR", 25: "1X EDR", 40: "4X QDR", 50: "1X HDR", 100: "4X EDR", 200: "4X HDR", 400: "4X NDR"}
COUNTERS = (
    "port_rcv_data port_xmit_data port_rcv_packets port_xmit_packets port_rcv_errors port_xmit_discards "
    "port_xmit_wait symbol_error link_downed link_error_recovery"
).split()
HW_COUNTERS = "out_of_buffer out_of_sequence packet_seq_err local_ack_timeout_err roce_adp_retrans".split()
V1, V2 = "IB/RoCE v1", "RoCE v2"
GID_SLOTS = 16
PCIE, XGMI = 2, 11
TOPOLOGY = "/sys/devices/virtual/kfd/kfd/topology"


class Symlink(NamedTuple):
    target: str


class Tree(dict):
    def add(self, folder, **files):
        self.update({f"{folder}/{name}": content for name, content in files.items()})

    def link(self, path, target):
        self[path] = Symlink(os.path.relpath(target, os.path.dirname(path)))

    def member(self, kind, parent, name):
        """A device of class `kind` below a PCI function; returns its folder."""
        folder = f"{parent}/{kind}/{name}"
        self.link(f"{folder}/device", parent)
        self.link(f"/sys/class/{kind}/{name}", folder)
        return folder


def tree(hardware, node):
    files = Tree()
    for number, hca in enumerate(hardware.hcas):
        _add_hca(files, hca, _pci_path(hardware, hca), number, node)
    for number, gpu in enumerate(hardware.gpus):
        add = _add_amd_card if gpu.vendor == "amd" else _add_nvidia_card
        add(files, hardware, number, node)
    if any(gpu.vendor == "amd" for gpu in hardware.gpus):
        _add_kfd(files, hardware, node)
    return files


def guid(node, number):
    return 0x0C42A10300000000 + (node << 16) + number


def nvidia_uuid(node, number):
    return f"GPU-{node:08x}-0000-4000-8000-{number:012x}"


def gpu_address(hardware, number):
    return os.path.basename(_pci_path(hardware, hardware.gpus[number]))


def _pci_path(hardware, device):
    """Root complex, root port, the switch's upstream and downstream ports, then the device."""
    beside = [id(other) for other in (*hardware.gpus, *hardware.hcas) if other.switch == device.switch]
    slot, bus = beside.index(id(device)), 0x10 + 0x18 * device.switch
    steps = [(bus, 1), (bus + 1, 0), (bus + 2, slot), (bus + 3 + slot, 0)]
    return f"/sys/devices/pci0000:{bus:02x}/" + "/".join(f"0000:{b:02x}:{d:02x}.0" for b, d in steps)


def _add_function(files, pci, device, driver, vendor, product, kind):
    speed = "32.0 GT/s PCIe"
    files.add(pci, vendor=f"{vendor:#06x}", device=f"{product:#06x}", numa_node=device.numa, **{"class": kind})
    files.add(pci, current_link_width=device.pcie_width, max_link_width=16)
    files.add(pci, current_link_speed=speed, max_link_speed=speed)
    files[f"{pci}/uevent"] = f"DRIVER={driver}\nPCI_SLOT_NAME={os.path.basename(pci)}"
    files[f"/sys/bus/pci/drivers/{driver}"] = FOLDER
    files.link(f"{pci}/driver", f"/sys/bus/pci/drivers/{driver}")
    files.link(f"/sys/bus/pci/devices/{os.path.basename(pci)}", pci)


def _gid(address):
    address = ipaddress.ip_address(address)
    digits = f"{int(address) | (0xFFFF << 32 if address.version == 4 else 0):032x}"
    return ":".join(digits[start : start + 4] for start in range(0, 32, 4))


def _gid_table(hca, number, node):
    if hca.gids is not None:
        return {index: (address.format(node=node), kind) for index, (address, kind) in hca.gids.items()}
    own = ipaddress.ip_address(hca.subnet_prefix) + guid(node, number)
    if hca.link_layer == "InfiniBand":
        return {0: (own, V1)}
    addresses = [own, *([hca.address.format(node=node)] if hca.address else [])]
    return dict(enumerate((address, kind) for address in addresses for kind in (V1, V2)))


def _add_hca(files, hca, pci, number, node):
    _add_function(files, pci, hca, hca.driver, 0x15B3, 0x1021, "0x020000" if hca.netdev else "0x020700")
    folder = files.member("infiniband", pci, hca.name)
    node_guid = _gid(guid(node, number))[20:]
    files.add(folder, node_type="1: CA", node_guid=node_guid, sys_image_guid=node_guid, fw_ver=hca.firmware)
    files.add(folder, hca_type="MT4129", board_id="MT_0000000838")
    files.add(files.member("infiniband_verbs", pci, f"uverbs{number}"), ibdev=hca.name)
    files.add("/dev/infiniband", rdma_cm=DEVICE, **{f"uverbs{number}": DEVICE})
    if hca.netdev:
        files[f"{pci}/net/{hca.netdev}"] = FOLDER
    port, managed = f"{folder}/ports/1", hca.link_layer == "InfiniBand" and hca.state == "ACTIVE"
    files.add(
        port,
        state=f"{STATES[hca.state]}: {hca.state}",
        phys_state="3: Disabled" if hca.state == "DOWN" else "5: LinkUp",
        link_layer=hca.link_layer,
        rate=f"{hca.rate} Gb/sec ({WIDTHS.get(hca.rate, '4X XDR')})",
        lid=hex(node * 16 + number if managed else 0),
        sm_lid=hex(hca.sm_lid if managed else 0),
    )
    files[f"{port}/pkeys/0"] = "0xffff"
    for name in (*COUNTERS, *HW_COUNTERS, *hca.counters):
        files[f"{port}/{'counters' if name in COUNTERS else 'hw_counters'}/{name}"] = hca.counters.get(name, 0)
    gids = _gid_table(hca, number, node)
    for index in {*range(GID_SLOTS), *gids}:
        address, kind = gids.get(index, ("::", None))
        files[f"{port}/gids/{index}"] = _gid(address)
        # The kernel fails a read of an empty slot's attributes. A folder is the plain thing that fails one too.
        files[f"{port}/gid_attrs/types/{index}"] = kind or FOLDER
        files[f"{port}/gid_attrs/ndevs/{index}"] = hca.netdev if kind and hca.netdev else FOLDER


def _render_minor(number, part=0):
    return 128 + 8 * number + part


def _add_amd_card(files, hardware, number, node):
    gpu = hardware.gpus[number]
    pci = _pci_path(hardware, gpu)
    _add_function(files, pci, gpu, "amdgpu", 0x1002, gpu.device_id, "0x120000")
    files["/sys/module/amdgpu/version"] = hardware.driver_version
    for name in (f"card{number}", f"renderD{_render_minor(number)}"):
        files.member("drm", pci, name)
        files[f"/dev/dri/{name}"] = DEVICE
    for part in range(1, PARTITIONS[gpu.partition]):
        name = f"renderD{_render_minor(number, part)}"
        files.member("drm", f"/sys/devices/platform/amdgpu_xcp_{7 * number + part - 1}", name)
        files[f"/dev/dri/{name}"] = DEVICE
    files.add(pci, product_name=gpu.name, unique_id=f"{guid(node, 256 + number):016x}", gpu_busy_percent=gpu.busy)
    files.add(pci, mem_info_vram_total=gpu.memory, mem_info_vram_used=gpu.memory_used)
    files.add(pci, current_compute_partition=gpu.partition, current_memory_partition="NPS1")
    files.add(f"{pci}/ras", umc_err_count=f"ue: {gpu.uncorrectable}\nce: 0", gfx_err_count="ue: 0\nce: 0")
    sensors = files.member("hwmon", pci, f"hwmon{number + 20}")
    files.add(sensors, name="amdgpu", temp2_label="junction", temp2_input=gpu.celsius * 1000)
    files.add(sensors, power1_input=gpu.watts * 10**6, power1_cap=750 * 10**6)


def _properties(**values):
    return "\n".join(f"{key} {value}" for key, value in values.items())


def _add_kfd(files, hardware, node):
    files["/dev/kfd"] = DEVICE
    files.link("/sys/class/kfd/kfd", os.path.dirname(TOPOLOGY))
    files[f"{TOPOLOGY}/generation_id"] = 1
    sockets = max(2, 1 + max(gpu.numa for gpu in hardware.gpus))
    parts = [(n, gpu, part) for n, gpu in enumerate(hardware.gpus) for part in range(PARTITIONS[gpu.partition])]
    devices = dict(enumerate(parts, sockets))
    for socket in range(sockets):
        near = [(PCIE, index) for index, (_, gpu, _) in devices.items() if gpu.numa == socket]
        _add_kfd_node(files, socket, near, gpu_id=0, cpu_cores_count=48, simd_count=0, gfx_target_version=0)
    for index, (number, gpu, part) in devices.items():
        peers = [(XGMI, i) for i, (_, other, _) in devices.items() if i != index and gpu.xgmi and other.xgmi]
        share = PARTITIONS[gpu.partition]
        _add_kfd_node(
            files,
            index,
            [(PCIE, gpu.numa), *peers],
            gpu_id=1000 + index,
            cpu_cores_count=0,
            simd_count=1216 // share,
            simd_per_cu=4,
            gfx_target_version=gpu.gfx,
            vendor_id=0x1002,
            device_id=gpu.device_id,
            location_id=(int(gpu_address(hardware, number).split(":")[1], 16) << 8) + part,
            domain=0,
            drm_render_minor=_render_minor(number, part),
            hive_id=guid(node, 512) if gpu.xgmi else 0,
            unique_id=guid(node, 256 + number),
            num_xcc=8 // share,
        )
        bank = _properties(heap_type=1, size_in_bytes=gpu.memory // share)
        files.add(f"{TOPOLOGY}/nodes/{index}/mem_banks/0", properties=bank, used_memory=gpu.memory_used // share)


def _add_kfd_node(files, index, links, gpu_id, **values):
    folder = f"{TOPOLOGY}/nodes/{index}"
    name = "ip discovery" if gpu_id else ""
    files.add(folder, gpu_id=gpu_id, name=name, properties=_properties(**values, io_links_count=len(links)))
    for number, (kind, to) in enumerate(links):
        link = _properties(type=kind, node_from=index, node_to=to, weight=15 if kind == XGMI else 20, flags=1)
        files[f"{folder}/io_links/{number}/properties"] = link


def _add_nvidia_card(files, hardware, number, node):
    gpu, address = hardware.gpus[number], gpu_address(hardware, number)
    _add_function(files, _pci_path(hardware, gpu), gpu, "nvidia", 0x10DE, gpu.device_id, "0x030200")
    files["/sys/module/nvidia/version"] = hardware.driver_version
    files.add("/dev", **dict.fromkeys(("nvidiactl", "nvidia-uvm", f"nvidia{number}"), DEVICE))
    files["/proc/driver/nvidia/version"] = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {hardware.driver_version}"
    about = {"Model": gpu.name, "GPU UUID": nvidia_uuid(node, number), "Bus Location": address, "Device Minor": number}
    files[f"/proc/driver/nvidia/gpus/{address}/information"] = "\n".join(f"{k}: \t {v}" for k, v in about.items())
