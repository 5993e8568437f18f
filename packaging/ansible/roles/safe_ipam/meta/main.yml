galaxy_info:
  author: The safe-ipam authors
  description: Keeps Docker networks off the ranges that a host and its site use
  license: Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
