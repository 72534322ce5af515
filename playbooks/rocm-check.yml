# Run a HIP kernel on every GPU, then rocm-bandwidth-test
- import_playbook: parts/packages.yml
  vars: {packages: [build-essential, rocm-bandwidth-test]}
  when: (orch_facts.rocm_version | default('') or '7') is version('7.9', '<')
  tags: bandwidth

- name: ROCm check
  hosts: all
  become: false
  vars:
    rocm: "{{ rocm_path | default('/opt/rocm') }}"
    target: "{{ gpu_target | default(orch_facts.gpu_target | default('')) }}"
    release: "{{ orch_facts.rocm_version | default('') or '7' }}"
    sample: |
      #include <hip/hip_runtime.h>
      #include <cstdio>
      #include <cstdlib>
      #include <vector>

      __global__ void add(const int *a, const int *b, int *sum) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        sum[i] = a[i] + b[i];
      }

      static void check(hipError_t status) {
        if (status == hipSuccess) return;
        std::fprintf(stderr, "%s\n", hipGetErrorString(status));
        std::exit(1);
      }

      int main() {
        const int n = 1 << 20, bytes = n * sizeof(int);
        int gpus = 0;
        check(hipGetDeviceCount(&gpus));
        for (int gpu = 0; gpu < gpus; gpu++) {
          std::vector<int> host(n);
          for (int i = 0; i < n; i++) host[i] = i;
          int *in, *out;
          check(hipSetDevice(gpu));
          check(hipMalloc(&in, bytes));
          check(hipMalloc(&out, bytes));
          check(hipMemcpy(in, host.data(), bytes, hipMemcpyHostToDevice));
          add<<<n / 256, 256>>>(in, in, out);
          check(hipGetLastError());
          check(hipMemcpy(host.data(), out, bytes, hipMemcpyDeviceToHost));
          for (int i = 0; i < n; i++)
            if (host[i] != 2 * i) return std::fprintf(stderr, "GPU %d adds wrongly\n", gpu), 1;
        }
        std::printf("%d GPUs add vectors correctly\n", gpus);
        return gpus == 0;
      }
  environment: {PATH: "{{ rocm }}/bin:{{ ansible_env.PATH }}", HIP_PLATFORM: amd}  # or hipcc may choose nvcc
  tasks:
    - name: Check for an AMD GPU
      assert:
        that: target is match('gfx')
        fail_msg: No AMD GPU is visible. Run `orch doctor`; after `orch play rocm`, a reboot is needed.
      tags: always

    - name: Compile and run the HIP sample for {{ target }}
      shell:
        cmd: |
          set -e
          folder=$(mktemp -d)
          trap 'rm -rf "$folder"' EXIT
          cat > "$folder/add.cpp"
          hipcc --offload-arch={{ target | quote }} -o "$folder/add" "$folder/add.cpp"
          "$folder/add"
        stdin: "{{ sample }}"
      register: sums
      changed_when: false
      tags: hip

    - name: Show its result
      debug: {msg: "{{ sums.stdout }}"}
      when: sums is not skipped
      tags: hip

    # From ROCm 7, the tool only runs plug-ins.
    - name: Measure the bandwidth between devices
      command: rocm-bandwidth-test {{ 'plugin --run tb p2p' if release is version('7', '>=') else '' }}
      when: release is version('7.9', '<')  # the tool is a package of the older repository
      register: bandwidth
      changed_when: false
      tags: bandwidth

    - name: Show the bandwidth
      debug: {msg: "{{ bandwidth.stdout_lines }}"}
      when: bandwidth is not skipped
      tags: bandwidth
