package socket

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"net"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const aclAttribute = "system.posix_acl_access"

// An Access says who may use a socket.
type Access struct {
	uid, gid int
	mode     fs.FileMode
	acl      string
}

// AccessTo returns the owner, the group, the mode and the ACL of the socket at path.
func AccessTo(path string) (Access, error) {
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err != nil {
		return Access{}, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	acl := make([]byte, 4096)
	n, err := unix.Getxattr(path, aclAttribute, acl)
	if unlessNoACL(err) != nil {
		return Access{}, &fs.PathError{Op: "getxattr", Path: path, Err: err}
	}
	return Access{int(stat.Uid), int(stat.Gid), fs.FileMode(stat.Mode).Perm(), string(acl[:max(n, 0)])}, nil
}

// Grant gives the socket at path this access, and at no moment any more.
func (a Access) Grant(path string) error {
	if err := os.Chmod(path, 0); err != nil {
		return err
	}
	if err := unlessNoACL(unix.Removexattr(path, aclAttribute)); err != nil {
		return err
	}
	if err := os.Lchown(path, a.uid, a.gid); err != nil {
		return err
	}
	if a.acl != "" { // It holds the mode too.
		return unix.Lsetxattr(path, aclAttribute, []byte(a.acl), 0)
	}
	return os.Chmod(path, a.mode)
}

func unlessNoACL(err error) error {
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.ENOTSUP) {
		return nil
	}
	return err
}

// admits reports whether a process could connect to a socket that has this access.
func (a Access) admits(p Peer) bool {
	const ownerWrites, groupWrites, othersWrite = 0o200, 0o020, 0o002
	switch {
	case a.mode&othersWrite != 0, a.mode&ownerWrites != 0 && int(p.UID) == a.uid:
		return true
	case a.mode&groupWrites == 0: // With an ACL, the group's bits are its mask.
		return false
	case a.acl == "":
		return slices.Contains(p.groups, uint32(a.gid))
	}
	return a.aclAdmits(p)
}

// aclAdmits reads the ACL as the kernel stores it: a version, and then entries of a tag, the permissions and an id.
func (a Access) aclAdmits(p Peer) bool {
	const versionSize, entrySize = 4, 8
	const namedUser, ownGroup, namedGroup = 0x02, 0x04, 0x08
	for entry := range slices.Chunk([]byte(a.acl[min(versionSize, len(a.acl)):]), entrySize) {
		id := binary.LittleEndian.Uint32(entry[4:])
		var applies bool
		switch entry[0] {
		case namedUser:
			applies = id == p.UID
		case namedGroup:
			applies = slices.Contains(p.groups, id)
		case ownGroup:
			applies = slices.Contains(p.groups, uint32(a.gid))
		}
		if applies && entry[2]&unix.W_OK != 0 {
			return true
		}
	}
	return false
}

// A Peer is the process at the other end of a connection, as the kernel saw it.
type Peer struct {
	PID    int
	UID    uint32
	groups []uint32
}

// PeerOf returns the peer of a Unix socket.
func PeerOf(conn *net.UnixConn) (p Peer, failure error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return p, err
	}
	err = raw.Control(func(fd uintptr) {
		var credentials *unix.Ucred
		if credentials, failure = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); failure != nil {
			return
		}
		p = Peer{int(credentials.Pid), credentials.Uid, []uint32{credentials.Gid}}
		groups := make([]uint32, 4096)
		size := uint32(4 * len(groups))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS, uintptr(unsafe.Pointer(&groups[0])),
			uintptr(unsafe.Pointer(&size)), 0)
		if errno == 0 {
			p.groups = append(p.groups, groups[:size/4]...)
		}
	})
	return p, errors.Join(err, failure)
}
