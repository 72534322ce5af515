# Turn NUMA balancing off and set iommu=pt; says if a reboot is due
- name: Host tuning
  hosts: all
  become: false
  vars:
    target: "{{ gpu_target | default(orch_facts.gpu_target | default('')) }}"
    wanted: "{{ kernel_arguments | default('iommu=pt pci=realloc=off' if target == 'gfx942' else 'iommu=pt') }}"
  tasks:
    - name: Read the NUMA balancing setting
      command: cat /proc/sys/kernel/numa_balancing
      register: balancing
      changed_when: false
      failed_when: false
      check_mode: false
      tags: numa

    # Not the sysctl module, so that ansible-core alone can run this too.
    - name: Keep NUMA balancing off
      copy: {dest: /etc/sysctl.d/90-orch.conf, content: "kernel.numa_balancing=0\n", mode: "0644"}
      when: balancing.rc == 0
      become: true
      tags: numa

    - name: Turn it off now
      shell: echo 0 > /proc/sys/kernel/numa_balancing
      when: balancing.rc == 0 and balancing.stdout != '0'
      become: true
      tags: numa

    - name: Look for GRUB
      stat: {path: /usr/sbin/update-grub}
      register: grub
      tags: boot

    - name: Make GRUB's folder of settings
      file: {path: /etc/default/grub.d, state: directory}
      when: grub.stat.exists
      become: true
      tags: boot

    - name: Add {{ wanted }} to the kernel's arguments
      copy:
        dest: /etc/default/grub.d/90-orch.cfg
        content: |
          GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX "{{ wanted | quote }}
        mode: "0644"
      when: grub.stat.exists
      become: true
      tags: boot

    - name: Update the boot menu
      shell: test /boot/grub/grub.cfg -nt /etc/default/grub.d/90-orch.cfg || { update-grub && echo updated; }
      when: grub.stat.exists
      become: true
      register: menu
      changed_when: "'updated' in menu.stdout_lines"
      tags: boot

    - name: Read the running kernel's arguments
      command: cat /proc/cmdline
      register: running
      changed_when: false
      check_mode: false
      tags: boot

    - name: Say whether a reboot is due
      debug:
        msg: >-
          {{ 'A reboot is due, for' if grub.stat.exists else 'There is no update-grub. Add by hand, then reboot:' }}
          {{ lacking | join(' ') }}
      vars:
        lacking: "{{ wanted.split() | reject('in', running.stdout.split()) | list }}"
      when: lacking | length > 0
      tags: boot
