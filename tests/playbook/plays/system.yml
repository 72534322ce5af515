# The modules that install things. `stock` is the folder of stand-ins.
- hosts: gpu01
  gather_facts: false
  ignore_errors: true
  tasks:
    - {name: Update, apt: {update_cache: true}}
    - name: Packages
      apt:
        name: "{{ item.name }}"
        state: "{{ item.state | default(omit) }}"
        purge: "{{ item.purge | default(omit) }}"
        install_recommends: "{{ item.recommends | default(omit) }}"
        cache_valid_time: 3600
      loop:
        - {name: [orch-one=1.*, orch-conf], recommends: false}
        - {name: orch-one}
        - {name: orch-one, state: latest}
        - {name: orch-non.}
        - {name: "orch-conf,orch-extra", state: absent}
        - {name: orch-conf, state: absent, purge: true}
    - name: Python packages
      pip:
        name: "{{ item.name }}"
        version: "{{ item.version | default(omit) }}"
        state: "{{ item.state | default(omit) }}"
        virtualenv: /run/venv
      environment: {PIP_NO_INDEX: 1, PIP_FIND_LINKS: "{{ stock }}/wheels"}
      loop:
        - {name: alpha, version: "1.0"}
        - {name: "alpha>=1,<3,beta"}
        - {name: alpha, state: latest}
        - {name: beta, state: absent}
    - name: Repositories
      git:
        repo: "{{ stock }}/repo"
        dest: /run/t/{{ item.dest }}
        version: "{{ item.version | default(omit) }}"
        depth: "{{ item.depth | default(omit) }}"
        update: "{{ item.updating | default(omit) }}"
      loop:
        - {dest: full}
        - {dest: full, version: v1}
        - {dest: full, version: side, updating: false}
        - {dest: full, version: side}
        - {dest: full, version: no-such}
        - {dest: tag, version: v1, depth: 1}
        - {dest: shallow, version: side, depth: 1}
        - {dest: shallow, version: side, depth: 1}
    - {name: Edit a checkout, copy: {dest: /run/t/full/file, content: edited}}
    - {name: An edited checkout, git: {repo: "{{ stock }}/repo", dest: /run/t/full, version: side, force: "{{ item }}"}, loop: [false, true]}
    - name: Downloads
      get_url:
        url: http://127.0.0.1:8000/{{ item.url | default('hello.txt') }}
        dest: /run/t/{{ item.dest }}
        checksum: "{{ item.checksum | default(omit) }}"
        mode: "{{ item.mode | default(omit) }}"
        force: "{{ item.force | default(omit) }}"
      loop:
        - {dest: download}
        - {dest: download, mode: "0600"}
        - {dest: download, mode: "0640", checksum: "sha256:{{ 'hello' | hash('sha256') }}"}
        - {dest: download, force: true}
        - {dest: wrong, checksum: "md5:{{ 'other' | hash('md5') }}"}
        - {dest: lost, url: lost}
        - {dest: ""}
    - name: Users
      user:
        name: "{{ item.name }}"
        groups: "{{ item.groups | default(omit) }}"
        append: "{{ item.append | default(omit) }}"
        shell: "{{ item.shell | default(omit) }}"
        comment: "{{ item.comment | default(omit) }}"
        state: "{{ item.state | default(omit) }}"
        remove: "{{ item.remove | default(omit) }}"
      loop:
        - {name: trainer, groups: [video], shell: /bin/bash, comment: Runs jobs}
        - {name: trainer, groups: "audio,video", append: true}
        - {name: trainer, groups: audio, append: true}
        - {name: trainer, groups: [video, users], shell: /bin/sh}
        - {name: trainer, groups: no-such}
        - {name: visitor}
        - {name: visitor, state: absent, remove: true}
    - {name: A system user, user: name=audio system=yes uid=777 home=/run/t/homes/audio group=video}
    - {name: Settings to edit, copy: {dest: /etc/sysctl.conf, content: "# kept\n net.ipv4.ip_default_ttl = 70 \n\nnet.ipv4.ip_default_ttl=71\n"}}
    - name: Kernel settings, all of the host's own network
      ansible.posix.sysctl:
        name: net.ipv4.{{ item.name }}
        value: "{{ item.value | default(omit) }}"
        state: "{{ item.state | default(omit) }}"
        reload: "{{ item.reload | default(omit) }}"
        sysctl_set: "{{ item.set | default(omit) }}"
      loop:
        - {name: ip_forward, value: true, reload: false}
        - {name: ip_forward, value: 1}
        - {name: ip_forward, value: "1"}
        - {name: ip_local_port_range, value: 20000 30000, set: true, reload: false}
        - {name: ip_local_port_range, value: 20000  30000, state: absent}
    - name: What came of it
      shell: |
        dpkg-query -W -f '${Package} ${Version} ${Status}\n' 'orch-*'; apt-mark showauto 'orch-*'
        grep -v ^root: /etc/passwd
        ls /run/venv/lib/*/site-packages | grep -E 'alpha|beta'
        for r in full shallow tag; do git -C /run/t/$r status -sb; git -C /run/t/$r log --oneline; done
        sysctl net.ipv4.ip_forward net.ipv4.ip_default_ttl net.ipv4.ip_local_port_range
