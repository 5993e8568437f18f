package socket

import (
	"errors"
	"io/fs"
	"os"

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
	if err := errors.Join(os.Chmod(path, 0), unlessNoACL(unix.Removexattr(path, aclAttribute)), os.Lchown(path, a.uid, a.gid)); err != nil {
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
