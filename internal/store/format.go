package store

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"net/netip"
	"strconv"
	"time"

	bolt "go.etcd.io/bbolt"

	"safe-ipam/internal/state"
)

// version is the format that this release writes. docs/state.md describes it.
const version = 1

// Buckets, and the keys of the meta bucket.
const (
	metaBucket   = "meta"
	grantBucket  = "pools"
	leaseBucket  = "leases"
	keyBucket    = "keys"
	memoryBucket = "memory"

	versionKey = "version"
	digestKey  = "digest"
	hostKey    = "host"
)

func buckets() []string {
	return []string{metaBucket, grantBucket, leaseBucket, keyBucket, memoryBucket}
}

// checksum hashes one record. bbolt checksums only its meta pages, so a flipped
// bit in a lease would give an address out twice. The file's digest is the sum
// of all checksums, which a commit can update without reading the rest.
func checksum(bucket string, key, value []byte) uint64 {
	h := fnv.New64a()
	for _, part := range [][]byte{[]byte(bucket), {0}, key, {0}, value} {
		_, _ = h.Write(part)
	}
	return h.Sum64()
}

func initialise(tx *bolt.Tx) error {
	for _, name := range buckets() {
		if _, err := tx.CreateBucket([]byte(name)); err != nil {
			return err
		}
	}
	w := writer{tx: tx}
	w.set(metaBucket, []byte(versionKey), []byte(strconv.Itoa(version)))
	return w.finish()
}

// A writer changes records and keeps the digest in step. It stops at its first
// error, which finish returns.
type writer struct {
	tx     *bolt.Tx
	digest uint64
	err    error
}

// set stores value, or deletes the record if value is nil.
func (w *writer) set(bucket string, key, value []byte) {
	if w.err != nil {
		return
	}
	b := w.tx.Bucket([]byte(bucket))
	if old := b.Get(key); old != nil {
		w.digest -= checksum(bucket, key, old)
	}
	if value == nil {
		w.err = b.Delete(key)
		return
	}
	w.digest += checksum(bucket, key, value)
	w.err = b.Put(key, value)
}

func (w *writer) finish() error {
	if w.err != nil {
		return w.err
	}
	return w.tx.Bucket([]byte(metaBucket)).Put([]byte(digestKey), binary.BigEndian.AppendUint64(nil, w.digest))
}

func apply(tx *bolt.Tx, change state.Change) error {
	w := writer{tx: tx, digest: binary.BigEndian.Uint64(tx.Bucket([]byte(metaBucket)).Get([]byte(digestKey)))}
	w.records(change.Delete, false)
	w.records(change.Put, true)
	return w.finish()
}

func (w *writer) records(r state.Records, keep bool) {
	set := func(bucket, key string, value []byte, err error) {
		if w.err = errors.Join(w.err, err); !keep {
			value = nil
		}
		w.set(bucket, []byte(key), value)
	}
	if r.Meta != nil {
		value, err := json.Marshal(r.Meta)
		set(metaBucket, hostKey, value, err)
	}
	for _, grant := range r.Grants {
		value, err := json.Marshal(grant)
		set(grantBucket, grant.ID.String(), value, err)
	}
	for _, lease := range r.Leases {
		set(leaseBucket, string(lease.Addr.AsSlice()), encodeLease(lease), nil)
	}
	for _, key := range r.Keys {
		value, err := json.Marshal(key)
		set(keyBucket, strconv.Itoa(key.Subnet.Addr().BitLen())+"/"+key.Name, value, err)
	}
	for _, hint := range r.Hints {
		value, err := json.Marshal(hint)
		set(memoryBucket, hint.Prefix.String(), value, err)
	}
}

// Leases are many and are read at every start, so they alone are not JSON.
const (
	leaseHeld = 1 << iota
	leaseFixed
	leaseHeader = 17 // flags, boot and time; the grant's id follows
)

func encodeLease(l state.Lease) []byte {
	var flags byte
	if l.Held {
		flags |= leaseHeld
	}
	if l.Fixed {
		flags |= leaseFixed
	}
	b := binary.BigEndian.AppendUint64([]byte{flags}, uint64(l.Boot))
	b = binary.BigEndian.AppendUint64(b, uint64(l.Since.UnixMilli()))
	return append(b, l.Grant.String()...)
}

// A reader collects records. Grants must come before leases.
type reader struct {
	state.Records
	ids map[string]state.GrantID
}

func (r *reader) record(bucket string, key, value []byte) error {
	switch bucket {
	case metaBucket:
		if string(key) == hostKey {
			return json.Unmarshal(value, &r.Meta)
		}
	case grantBucket:
		id, err := state.ParseGrantID(string(key))
		if err := errors.Join(err, appendJSON(&r.Grants, value)); err != nil {
			return err
		}
		r.ids[string(key)], r.Grants[len(r.Grants)-1].ID = id, id
	case leaseBucket:
		return r.lease(key, value)
	case keyBucket:
		return appendJSON(&r.Keys, value)
	case memoryBucket:
		return appendJSON(&r.Hints, value)
	}
	return nil
}

func (r *reader) lease(key, value []byte) error {
	addr, _ := netip.AddrFromSlice(key)
	id := r.ids[string(value[min(leaseHeader, len(value)):])]
	if !id.Subnet.Contains(addr) {
		return fmt.Errorf("the lease of %s is in no pool", addr)
	}
	r.Leases = append(r.Leases, state.Lease{
		Addr:  addr,
		Grant: id,
		Held:  value[0]&leaseHeld != 0,
		Fixed: value[0]&leaseFixed != 0,
		Boot:  state.Boot(binary.BigEndian.Uint64(value[1:])),
		Since: time.UnixMilli(int64(binary.BigEndian.Uint64(value[9:]))).UTC(),
	})
	return nil
}

func appendJSON[T any](list *[]T, value []byte) error {
	var record T
	err := json.Unmarshal(value, &record)
	*list = append(*list, record)
	return err
}

func read(tx *bolt.Tx) (state.Records, error) {
	meta := tx.Bucket([]byte(metaBucket))
	if meta == nil {
		return state.Records{}, damaged(errors.New("it has no meta bucket"))
	}
	// The version comes first, for a later format may compute its digest otherwise.
	if found, _ := strconv.Atoi(string(meta.Get([]byte(versionKey)))); found > version {
		return state.Records{}, fmt.Errorf("%s has format %d and this safe-ipam reads format %d, so it is left untouched; "+
			"upgrade safe-ipam again, or move the file away and run 'safe-ipam repair'", tx.DB().Path(), found, version)
	}
	r := reader{ids: map[string]state.GrantID{}}
	var sum uint64
	for _, name := range buckets() {
		b := tx.Bucket([]byte(name))
		if b == nil {
			return state.Records{}, damaged(fmt.Errorf("it has no %s bucket", name))
		}
		if name == leaseBucket {
			r.Leases = make([]state.Lease, 0, b.Stats().KeyN)
		}
		if err := b.ForEach(func(key, value []byte) error {
			if name != metaBucket || string(key) != digestKey {
				sum += checksum(name, key, value)
			}
			return r.record(name, key, value)
		}); err != nil {
			return state.Records{}, damaged(err)
		}
	}
	if !bytes.Equal(meta.Get([]byte(digestKey)), binary.BigEndian.AppendUint64(nil, sum)) {
		return state.Records{}, damaged(errors.New("its records do not match their digest"))
	}
	return r.Records, nil
}
